"""The report on one detector, and the parts that it shares with the report on a study."""
