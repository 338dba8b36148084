"""Users, their tokens and logins, and the audit trail."""
