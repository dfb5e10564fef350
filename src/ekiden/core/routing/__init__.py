"""A front's decisions: which worker gets a request, which peer it fetches from, and where it goes if that one dies."""
