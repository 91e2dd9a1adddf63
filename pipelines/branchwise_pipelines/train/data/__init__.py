"""From records to a step's packs. The result is the same in every process."""
