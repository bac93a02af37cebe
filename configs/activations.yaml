# Activations made elsewhere: step-N.safetensors, each with a [sequence, position, width] tensor per component.
activations: my-activations
dictionary: {features: 1024, active: 24}
