"""Group finished runs into configurations, and compare those."""
