"""The web console's pages, without their routes: those are `exeat/service/routes/console*.py`."""
