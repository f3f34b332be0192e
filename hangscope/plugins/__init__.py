"""All that is known of each library, a folder for each. `registry` lists them."""
