"""Fine-tune restoration networks as FiRe priors, and prove them inside FiRe-HQS."""
