"""Input: arrays, image folders and named data sets, and the batches made from them."""
