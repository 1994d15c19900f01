"""An incident as text, and a run as a summary or an HTML page. No framework."""
