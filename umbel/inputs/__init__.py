"""Reading what users write: scenarios, fleets, traces and references to their code."""
