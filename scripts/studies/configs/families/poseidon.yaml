base: {steps: 2000}
retrofit: {steps: 500}
