"""A verifiers task set with a tool. It runs in verifiers' own environment."""

import verifiers.v1 as vf

SHELVES = {"atlas": "shelf-17", "ledger": "shelf-42", "primer": "shelf-5"}


class CatalogueTools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "catalogue"

    @vf.tool
    def find(self, title: str) -> str:
        """Tells where a book is."""
        return SHELVES[title]


class CatalogueData(vf.TaskData):
    answer: str


class CatalogueTask(vf.Task[CatalogueData]):
    @classmethod
    def toolsets(cls, config):
        return [CatalogueTools(vf.ToolsetConfig())]

    @vf.reward(weight=1.0)
    async def right(self, trace: vf.Trace) -> float:
        if trace.last_reply == "Break the reward.":
            raise ValueError("an unreadable answer")
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.25)
    async def looked(self, trace: vf.Trace) -> float:
        return float(trace.num_turns > 1)


class CatalogueConfig(vf.TasksetConfig):
    books: int = 3


class CatalogueTaskset(vf.Taskset[CatalogueTask, CatalogueConfig]):
    def load(self):
        for title, shelf in list(SHELVES.items())[: self.config.books]:
            yield CatalogueTask(CatalogueData(prompt=f"Where is the {title}?", answer=shelf), self.config.task)


__all__ = ["CatalogueTaskset"]

if __name__ == "__main__":
    CatalogueTools.run()
