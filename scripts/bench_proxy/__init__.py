"""A bare mitmdump and pxcache side by side on loopback: delay, start-up, scaling, streams and memory."""
