"""Statistics, plots and pages. These read run folders only, and run nothing from them."""
