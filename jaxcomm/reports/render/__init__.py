"""Renders a report as text, HTML, JUnit or Prometheus. Renderers decide nothing."""
