"""The sections of the reports. Each function turns metrics and predictions into tables, plots and text."""
