"""Tables, charts, contact sheets and HTML reports."""
