"""Runs a model again, for the predictions of a posterior or for the joint draws of its observations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

from planppl.api.call_options import CallOptions
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import PreparedRun, prepare_run
from planppl.api.results.posterior import Posterior
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.dispatch import run_inference
from planppl.inference.problem import InferenceProblem
from planppl.inference.result import InferenceResult
lazy from planppl.inference.methods.prediction import PredictionResult, run_predictions


class PredictionRunner:
    """Predicts the observations of `loaded` under `call`, whose main run is `prepared`."""

    def __init__(self, loaded: LoadedProgram, call: CallOptions, prepared: PreparedRun) -> None:
        self._loaded = loaded
        self._call = call
        self._prepared = prepared

    @cached_property
    def _problem(self) -> InferenceProblem:
        """The main run's problem or, if its method ignores the plan, that of the default run."""
        if self._call.inference_options.method != "rejection":
            return self._prepared.problem
        options = {**self._call.explicit_options, "method": None, "force": True}
        return prepare_run(self._loaded, options, has_data=0 in self._prepared.problem.arguments).problem

    def attach_to_posterior(self, posterior: Posterior, get_inputs: Callable[[], InputTables]) -> None:
        """Let `posterior` run again on the data that `get_inputs` provides."""
        is_hamiltonian = posterior.method == "hmc"

        def run_with_observations() -> InferenceResult:
            problem, options = self._prepared.problem, self._call.inference_options.with_statistics(None)
            problem = problem._replace(settings=problem.settings._replace(records_observations=True))
            return run_inference(problem, get_inputs(), replace(options, progress=None))

        def run(levels: Sequence[float] | None, log_evidence: float | None) -> PredictionResult:
            options = replace(self._call.inference_options, quantiles=levels or (), progress=None)
            detail: Literal["fans", "summaries"] = "fans" if levels is None else "summaries"
            return run_predictions(self._problem, get_inputs(), options, log_evidence, detail, is_hamiltonian)

        posterior.run_predictions, posterior.run_with_observations = run, run_with_observations
