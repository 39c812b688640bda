"""An Airflow 3 DAG: validate, train, evaluate. Copy it into your dags folder.

Variables reach the commands through the environment, quoted, and never as a part of their text:

    loratrain_config     a YAML file of settings
    loratrain_runs       the folder for run folders, which every worker must see
    loratrain_data       optional: in place of the file's data.path
    loratrain_eval_data  optional: what to score. Default: the rows held out for validation
    loratrain_command    optional: the path of `loratrain`, which belongs in an environment apart from Airflow's
"""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

ENVIRONMENT = {
    "LORATRAIN": "{{ var.value.get('loratrain_command', 'loratrain') }}",
    "LORATRAIN_CONFIG": "{{ var.value.loratrain_config }}",
    "LORATRAIN_DATA": "{{ var.value.get('loratrain_data', '') }}",
    "LORATRAIN_EVAL_DATA": "{{ var.value.get('loratrain_eval_data', '') }}",
    # One folder for all tries of a DAG run, so a retry resumes.
    "LORATRAIN_RUN": "{{ var.value.loratrain_runs }}/{{ run_id | replace('/', '-') | replace(':', '-') }}",
}
SETTINGS = '"config=$LORATRAIN_CONFIG" ${LORATRAIN_DATA:+"data.path=$LORATRAIN_DATA"}'
EVALUATE = """
if [ -n "$LORATRAIN_EVAL_DATA" ]; then rows=("data.path=$LORATRAIN_EVAL_DATA"); else rows=(--only val); fi
set -o pipefail
"$LORATRAIN" eval "$LORATRAIN_RUN" "${rows[@]}" | tee "$LORATRAIN_RUN/evaluation.json"
"""


def step(name: str, command: str, retries: int = 0) -> BashOperator:
    return BashOperator(
        task_id=name,
        bash_command=command,
        env=ENVIRONMENT,
        append_env=True,
        retries=retries,
        retry_delay=timedelta(seconds=10),
    )


with DAG(
    "loratrain", schedule="@weekly", start_date=datetime(2026, 1, 1, tzinfo=UTC), catchup=False, max_active_runs=1
):
    validate = step("validate", f'exec "$LORATRAIN" prepare {SETTINGS}')
    train = step("train", f'exec "$LORATRAIN" launch {SETTINGS} "output_dir=$LORATRAIN_RUN"', retries=3)
    evaluate = step("evaluate", EVALUATE, retries=1)
    validate >> train >> evaluate
