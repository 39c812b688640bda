# Copy to .github/workflows/model.yaml in your fork, with your manifest as manifest.yaml.
# Pushes and pull requests are checked. A merge to main runs everything.
name: model
on:
  push:
    branches: ["**"]
  pull_request:
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.12", cache: pip}
      - run: pip install .
      - run: loratrain pipeline manifest.yaml --check

  publish:
    if: github.event_name == 'push' && github.ref == 'refs/heads/main'
    needs: check
    runs-on: ubuntu-latest
    timeout-minutes: 355
    concurrency: {group: model, cancel-in-progress: false}
    permissions:
      contents: write
    env:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      AWS_DEFAULT_REGION: ${{ vars.AWS_DEFAULT_REGION }}
      TNR_API_TOKEN: ${{ secrets.TNR_API_TOKEN }}
      SLACK_WEBHOOK_URL: ${{ secrets.SLACK_WEBHOOK_URL }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.12", cache: pip}
      - run: pip install ".[s3]"
      - run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
      # A runner lives for six hours. Run the job again, and it goes on from the store.
      # A version that is tagged already is refused, so raise it with each merge that is to make a model.
      - run: exec loratrain pipeline manifest.yaml compute.max_hours=5.5
      - if: always()
        run: loratrain cleanup
