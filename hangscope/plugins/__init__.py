"""All that is known of each library, a folder for each. Third parties import `api`."""
