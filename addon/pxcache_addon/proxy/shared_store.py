# forwards
class SharedStore:
    def __init__(self, service):
        pass
