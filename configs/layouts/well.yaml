# The Well's files describe themselves: each field has attributes that say which dimensions it has.
well:
  when: {arrays: ["t[012]_fields/*"]}
