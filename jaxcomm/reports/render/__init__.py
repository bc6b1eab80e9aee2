"""A report as text, HTML, JUnit or Prometheus. These decide nothing."""
