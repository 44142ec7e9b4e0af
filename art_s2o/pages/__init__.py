"""All HTML and plots. A page reads results and computes nothing."""
