"""Contains one package for each command. They use the rest of the project, and nothing else imports them."""
