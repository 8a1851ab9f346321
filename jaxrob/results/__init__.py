"""What every kind of fit returns: summaries, tests, tails, batches and bootstrap intervals."""
