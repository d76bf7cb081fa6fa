"""Events as sums and as text, for the console, the commands and the page alike."""
