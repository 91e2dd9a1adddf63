import click


@click.command()
def demo():
    pass


@click.command()
def serve():
    pass
