"""The backward pass: gathering again, reducing, and the user's gradient hooks."""
