array: libricss
conditions: [0S, 0L, OV10, OV20, OV30, OV40]
parts: {dev: [0], eval: [1, 2, 3, 4, 5, 6, 7, 8, 9]} # Session numbers.
