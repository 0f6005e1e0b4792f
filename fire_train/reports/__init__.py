"""Tables, charts and pages. Whatever text they are given stays text."""
