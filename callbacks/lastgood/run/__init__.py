"""The coordinator that every framework reports to. No framework."""
