"""What one worker does with a request's body, apart from HTTP."""

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.serving.server.metrics import Metrics
from dlrm_pipeline.serving.server.protocol import (
    PredictRequest,
    RequestError,
    check_single_values,
    parse_request,
    response_body,
)
from dlrm_pipeline.serving.server.served_model import ServedModel


class Service:
    def __init__(self, model: ServedModel, metrics: Metrics, max_rows: int) -> None:
        self.model, self.metrics, self.max_rows = model, metrics, max_rows
        self.latest_request: PredictRequest | None = None
        """The latest request that was scored. A new model must be able to score it."""
        self.refusal: str | None = None
        """Why the model that is now in the watched folder is not being served."""

    def predict(self, body: bytes) -> tuple[bytes, str]:
        """The response's body, and the version that scored it."""
        request = parse_request(body, self.max_rows)
        model = self.model  # Read once, so that a swap cannot divide a request between two models.
        if body.count(b"[") > 1:
            check_single_values(request, [column.name for column in model.scorer.encoder.schema.having("categorical")])
        try:
            outputs, missing, unseen = model.scorer.score_request(*request)
        except PipelineError as error:
            raise RequestError(400, str(error)) from error
        response = response_body(outputs)
        if request.instances:
            self.latest_request = request
            self.metrics.count_rows(outputs, model.scorer.feature_names, missing, unseen)
        return response, model.version
