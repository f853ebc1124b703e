"""Controllers: rules, networks and their features, the policy file, and the fallback guard."""
