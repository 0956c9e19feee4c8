"""Prior densities over the rows of a softmax layer, and their fitters."""
