"""Forecasting which roles will form, when and where. Roles need no dictionary, so other runs can teach it."""
