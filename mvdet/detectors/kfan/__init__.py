"""The k-fan recogniser of Crandall, Felzenszwalb and Huttenlocher, one for each class and view bin."""
