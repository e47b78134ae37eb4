"""The Ray actors and the code that starts and links them. No other part imports Ray, and these decide nothing."""
