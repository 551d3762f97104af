name: pixels
size: 64
