"""jaxcomm explain: finds the root cause in the logs of a failed job."""
