- id: planppl-check
  name: planppl check
  description: Prove that each program's inference plan holds.
  entry: planppl check
  language: python
  files: \.(ppl|py)$
