"""python deploy/metaflow_flow.py run --recipe recipe.yaml

For a remote step, add `--with kubernetes:image=train-lora,gpu=1`, and keep the store and the data on S3.
"""

from metaflow import FlowSpec, Parameter, retry, step


class TrainLoraFlow(FlowSpec):
    recipe = Parameter("recipe", required=True, help="A YAML or JSON recipe.")

    @step
    def start(self):
        from trainer import Recipe, check_job

        recipe = Recipe.load(self.recipe)
        self.job_id = check_job(recipe)["job_id"]  # bad input ends the flow here, without a GPU
        # Metaflow stores artifacts, so a signed URL belongs in no recipe that runs this way.
        self.settings = recipe.model_copy(update={"job_id": self.job_id})
        self.next(self.train)

    @retry(times=4, minutes_between_retries=1)
    @step
    def train(self):
        from trainer import run_job

        result = run_job(self.settings)  # a retry continues from the last checkpoint
        if result.outcome in ("suspended", "refused", "busy"):
            raise RuntimeError(result.error["message"])
        self.error, self.artifacts = result.error, result.artifacts
        self.next(self.end)

    @step
    def end(self):
        if self.error:  # raised here, where it is not retried
            raise RuntimeError(f"{self.error['message']} {self.error['advice']}")
        print(*(artifact["uri"] for artifact in self.artifacts), sep="\n")


if __name__ == "__main__":
    TrainLoraFlow()
