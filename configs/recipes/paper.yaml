# The paper's retrofit: the fair CRPS of single network calls, with the family's settings from Table 5.
unroll: 1
