from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels. There must be one."""
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, name
        return sum(values)
