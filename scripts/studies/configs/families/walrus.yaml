base: {steps: 1500}
retrofit: {steps: 400}
