"""All that passes between the orchestrator and the stages."""
