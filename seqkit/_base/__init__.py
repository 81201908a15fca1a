"""Array helpers and argument checks that do not depend on the ``Ragged`` type."""
