"""What the three chat protocols share: messages, tools, reply blocks and stored responses."""
