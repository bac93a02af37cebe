from tdyn.cli import app

app(prog_name="tdyn")
