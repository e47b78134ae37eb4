from playwright.sync_api import expect

from tests.support.browser import browser_page, legend
from tests.support.services import Service, eventually, title_of


def test_the_page_tells_of_an_engine_that_is_killed_and_comes_back(engine, tiny_model, tmp_path):
    with Service(tmp_path, tiny_model, engine=engine) as service, browser_page() as page:
        eventually(lambda: "Serving on" in service.output)
        page.goto(service.link)
        expect(page.locator("#sentence")).to_have_text("The engines are starting.")
        expect(page.locator("#cause")).to_be_hidden()
        client = service.connect()
        client.batch(1)
        expect(legend(page, "Reward", "step")).to_have_text("1")
        client.update_weights(tiny_model, version=1)
        [server] = [each for each in service.processes("sglang.launch_server") if "lifeline" not in title_of(each)]
        server.kill()
        expect(page.locator("#sentence")).to_have_text("No engine is up.")
        expect(page.locator("#status")).to_have_class("badge bad")
        expect(page.locator("#fleet")).to_have_text("1 of 1 down")
        expect(page.locator("#cause")).to_contain_text("Engine 0: ")
        assert "No engine is up." in service.command("status")[1]
        client.batch(2)
        client.update_weights(tiny_model, version=2)
        client.batch(3)
        expect(legend(page, "Reward", "step")).to_have_text("3")
        expect(page.locator("#status")).to_have_class("badge good")
        expect(page.locator("#fleet")).to_have_text("1 of 1 serving")
        expect(page.locator("#cause")).to_be_hidden()
