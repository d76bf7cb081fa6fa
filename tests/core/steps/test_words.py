from pxcache_core.steps.words import Words


def test_a_path_and_its_pieces_are_held_but_no_part_of_a_word():
    words = Words(["See src/main_loop.py."])
    asked = ["src/main_loop.py", "main_loop", "src", "main", "src/main"]
    assert [word for word in asked if word in words] == asked[:3]


def test_a_copy_grows_by_itself():
    words = Words(["first"])
    twin = words.copy()
    twin.add("second")
    assert ("first" in twin, "second" in twin, "second" in words) == (True, True, False)
