# Replace this with your own. Workers share no disk, so give their agents no file or command tools.
agents:
  default:
    system: You answer briefly.
