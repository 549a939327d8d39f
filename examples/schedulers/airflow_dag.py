"""A spec as a step of an Airflow 3 DAG. A retry skips a finished step, reopens a failed one, and rejoins one whose
process was killed. A step that Airflow ended with SIGTERM is cancelled, and stays so."""

import os
from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

RESULTS = os.environ.get("TICKET_RESULTS", "/tmp/tickets")

with DAG("sort_ticket", schedule=None, params={"text": "I lost my card."}):
    BashOperator(
        task_id="sort",
        bash_command='{% if ti.try_number > 1 %}acc retry "$STEP"; {% endif %}'
        'acc run "$SPEC" --id "$STEP" --input "text=Ticket: $TEXT" '
        '--output-file "$RESULTS/$STEP.json" --skip-if-output-exists',
        # As variables, so that the shell never reads a ticket's text as a command.
        env={
            "SPEC": str(Path(__file__).with_name("ticket.yaml")),
            "RESULTS": RESULTS,
            "STEP": "sort-{{ run_id }}",
            "TEXT": "{{ params.text }}",
        },
        append_env=True,
        retries=2,
    )
