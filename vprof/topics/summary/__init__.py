"""The whole answer: on one screen, or as a report with every topic's sections."""
